# The GLCM stack as published: a k-NN of five on the three members' predicted labels.
model:
  class_path: lightning_modules.EstimatorHead
  init_args:
    extractor:
      class_path: slicewise_core.features.glcm_statistics.GlcmStatistics
    steps:
      - class_path: sklearn.preprocessing.StandardScaler
      - class_path: slicewise_core.estimators.stacking.GroupedStack
        init_args:
          members:
            knn:
              class_path: sklearn.neighbors.KNeighborsClassifier
              init_args: {n_neighbors: 5}
            tree:
              class_path: sklearn.tree.DecisionTreeClassifier
              init_args: {max_depth: 7}
            naive_bayes:
              class_path: sklearn.naive_bayes.GaussianNB
          meta:
            class_path: sklearn.neighbors.KNeighborsClassifier
            init_args: {n_neighbors: 5}
          inputs: labels
