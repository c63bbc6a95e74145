# A pretrained timm network, fine-tuned with a linear layer on top.
model:
  class_path: lightning_modules.FineTune
  init_args:
    extractor:
      class_path: slicewise_core.features.backbone.Backbone
      init_args: {name: resnet18.a1_in1k, size: 224, trainable: true, crop: true, mirror: true}
    tuning: {epochs: 10}
