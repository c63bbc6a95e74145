# `best` for an 8 GB card: its members, and a ConvNeXt-Tiny from ImageNet-22k.
model:
  class_path: lightning_modules.Stack
  init_args:
    members:
      network:
        class_path: lightning_modules.FineTune
        init_args:
          extractor:
            class_path: slicewise_core.features.backbone.Backbone
            init_args:
              name: convnext_atto.d2_in1k
              size: 128
              trainable: true
              crop: true
              mirror: true
              lesion_map: true
              close_up: 96
          tuning:
            epochs: 14
            patience: 14
            augmentation: 2
            scanner: 0.5
            freeze: 0.3
            freeze_depthwise: true
            averaged_epochs: 3
      unfrozen:
        class_path: lightning_modules.FineTune
        init_args:
          extractor:
            class_path: slicewise_core.features.backbone.Backbone
            init_args:
              name: convnext_atto.d2_in1k
              size: 128
              trainable: true
              crop: true
              mirror: true
              lesion_map: true
              close_up: 96
          tuning: {epochs: 10, freeze_depthwise: true}
      large:
        class_path: lightning_modules.FineTune
        init_args:
          extractor:
            class_path: slicewise_core.features.backbone.Backbone
            init_args:
              name: convnext_tiny.fb_in22k_ft_in1k
              size: 160
              trainable: true
              crop: true
              mirror: true
              lesion_map: true
              close_up: 112
          tuning: {epochs: 8, freeze_depthwise: true, averaged_epochs: 2}
      fesae:
        class_path: lightning_modules.FESAE
        init_args:
          extractor: {class_path: slicewise_core.features.fesae.FESAEFeatures}
      svm:
        class_path: lightning_modules.EstimatorHead
        init_args:
          extractor: {class_path: slicewise_core.features.fesae.FESAEFeatures}
          steps:
            - {class_path: sklearn.preprocessing.StandardScaler}
            - {class_path: sklearn.svm.SVC, init_args: {C: 10}}
