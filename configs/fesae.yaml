# Colour, texture, shape and wavelet features into a feature-enhanced stacked autoencoder.
model:
  class_path: lightning_modules.FESAE
  init_args:
    extractor:
      class_path: slicewise_core.features.fesae.FESAEFeatures
      init_args: {colour_map: jet, wavelet: haar, skull_removal: false}
    hidden_sizes: [500, 100, 50]
    alpha: dynamic
    pretrain_epochs: [15, 15, 15]
    softmax_epochs: 15
    finetune_epochs: 50
