# The strongest: a fine-tuned ConvNeXt, stacked with FESAE and an SVM on hand-made features.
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
              {name: convnext_atto.d2_in1k, size: 128, trainable: true, crop: true, mirror: true}
          tuning: {epochs: 6, learning_rate: 5.0e-4}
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
