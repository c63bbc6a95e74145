# A fine-tuned CNN's embeddings, PCA, and a weighted vote of XGBoost, AdaBoost and a random forest.
model:
  class_path: lightning_modules.EstimatorHead
  init_args:
    extractor:
      class_path: slicewise_core.features.backbone.Backbone
      init_args: {name: convnext_atto.d2_in1k, size: 128, trainable: true, crop: true, mirror: true}
    tuning: {epochs: 6}
    steps:
      - class_path: slicewise_core.estimators.reduction.ValidatedPCA
        init_args: {sizes: [16, 32, 64]}
      - class_path: slicewise_core.estimators.voting.WeightedVote
        init_args:
          voting: soft
          resample: true
          members:
            xgboost: {class_path: slicewise_core.estimators.boosting.BoostedTrees}
            adaboost:
              class_path: sklearn.ensemble.AdaBoostClassifier
              init_args:
                n_estimators: 60
                estimator:
                  class_path: sklearn.tree.DecisionTreeClassifier
                  init_args: {max_depth: 3, max_features: sqrt}
            forest:
              class_path: sklearn.ensemble.RandomForestClassifier
              init_args: {n_estimators: 150}
          bystanders:
            knn: {class_path: sklearn.neighbors.KNeighborsClassifier}
            tree: {class_path: sklearn.tree.DecisionTreeClassifier, init_args: {max_depth: 8}}
