# PyRadiomics' 851 features of each volume's tumour, in millimetres; 19 components and an SVM.
model:
  class_path: lightning_modules.EstimatorHead
  init_args:
    extractor:
      class_path: slicewise_core.features.radiomics.Radiomics3D
      init_args: {bin_width: 25, wavelet: coif1, levels: 1}
    steps:
      - {class_path: sklearn.preprocessing.StandardScaler}
      - {class_path: slicewise_core.estimators.reduction.CappedPCA, init_args: {n_components: 19}}
      - {class_path: sklearn.svm.SVC, init_args: {class_weight: balanced}}
data:
  read: {volumes: true}
