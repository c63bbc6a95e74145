# The GLCM stack with a random forest on top, which also sees the twelve features.
model:
  class_path: lightning_modules.EstimatorHead
  init_args:
    extractor:
      class_path: slicewise_core.features.glcm_statistics.GlcmStatistics
    steps:
      - class_path: sklearn.preprocessing.StandardScaler
      # Several of the twelve say nearly the same, which would count twice in a distance.
      - class_path: slicewise_core.estimators.reduction.CappedPCA
        init_args: {n_components: 12, whiten: true}
      - class_path: slicewise_core.estimators.stacking.GroupedStack
        init_args:
          members:
            knn:
              class_path: sklearn.neighbors.KNeighborsClassifier
              init_args: {n_neighbors: 5, weights: distance}
            tree:
              class_path: sklearn.tree.DecisionTreeClassifier
              init_args: {max_depth: 7}
            naive_bayes:
              class_path: sklearn.naive_bayes.GaussianNB
          meta:
            class_path: sklearn.ensemble.RandomForestClassifier
            init_args: {n_estimators: 200, min_samples_leaf: 2}
          passthrough: true
