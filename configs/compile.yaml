# Train through torch.compile, with CUDA graphs on a GPU. It needs a compiler, and pays in long fits.
trainer:
  callbacks:
    - class_path: lightning_modules.callbacks.compiling.CompileLoss
