# The quickest way to a fine-tune's accuracy: five epochs of a small ConvNeXt, helped by any masks.
model:
  class_path: lightning_modules.FineTune
  init_args:
    extractor:
      class_path: slicewise_core.features.backbone.Backbone
      init_args:
        name: convnext_atto.d2_in1k
        size: 128
        trainable: true
        crop: true
        lesion_map: true
    tuning:
      epochs: 5
      learning_rate: 0.001
      freeze: 0.3
      freeze_depthwise: true
      averaged_epochs: 1
