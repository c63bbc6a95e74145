# Learns your masks: a U-Net on a pretrained encoder, for `slicewise segment`. It needs no labels.
model:
  class_path: lightning_modules.UNet
  init_args:
    network: {encoder: resnet18.a1_in1k}
