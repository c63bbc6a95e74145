# Radiomic features of the tumour (your masks, else found by solidity) and around it, and an SVM.
model:
  class_path: lightning_modules.EstimatorHead
  init_args:
    extractor:
      class_path: slicewise_core.features.radiomics.Radiomics
      init_args:
        bin_width: 25
        wavelet: coif1
        levels: 1
        millimetres: true
        rings: [8, 24]
        position: true
    steps:
      - {class_path: sklearn.preprocessing.StandardScaler}
      - class_path: slicewise_core.estimators.reduction.ValidatedPCA
        init_args:
          sizes: [19, 32, 64, 128]
          estimator: {class_path: sklearn.svm.SVC, init_args: {C: 10, class_weight: balanced}}
      - {class_path: sklearn.svm.SVC, init_args: {C: 10, class_weight: balanced}}
