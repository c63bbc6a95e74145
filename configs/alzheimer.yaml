# Dementia stage from registered T1 slices: a regional intensity map, and LDA across patients.
model:
  class_path: lightning_modules.EstimatorHead
  init_args:
    extractor:
      class_path: slicewise_core.features.brain.BrainFeatures
      init_args: {families: [], maps: [histogram], grid: 56, merge_sides: true}
    steps:
      - {class_path: slicewise_core.estimators.reduction.CappedPCA, init_args: {n_components: 256}}
      - {class_path: slicewise_core.estimators.patients.PatientLDA}
