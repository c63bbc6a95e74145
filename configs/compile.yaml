# Train through torch.compile, with CUDA graphs on a GPU. It needs a compiler, and is slow to start.
trainer:
  callbacks:
    - class_path: lightning_modules.callbacks.compiling.CompileLoss
