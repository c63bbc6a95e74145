# Dementia from T1 volumes (tissue volumes and a map of CSF) or registered slices; LDA by patient.
model:
  class_path: lightning_modules.EstimatorHead
  init_args:
    extractor:
      class_path: slicewise_core.features.brain.BrainFeatures
      init_args: {families: [], maps: [histogram], grid: 56, merge_sides: true}
    volume_extractor:
      class_path: slicewise_core.features.morphometry.RegionalTissue
    # Of a volume's features the head gets the map of CSF, which validation favoured.
    ignore: ["*_ml", brain_fraction, alignment_*]
    pooling: mean  # Every slice shows atrophy.
    steps:
      - {class_path: slicewise_core.estimators.reduction.CappedPCA, init_args: {n_components: 256}}
      - {class_path: slicewise_core.estimators.patients.PatientLDA}
