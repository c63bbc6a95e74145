# torchvision's pretrained ResNet-18, frozen, under an SVM: a baseline that trains no network.
model:
  class_path: lightning_modules.EstimatorHead
  init_args:
    extractor:
      class_path: slicewise_core.features.backbone.Backbone
      init_args: {name: "torchvision:resnet18", size: 224, crop: true, mirror: true}
    steps:
      - {class_path: sklearn.preprocessing.StandardScaler}
      - {class_path: sklearn.svm.SVC, init_args: {C: 10, class_weight: balanced}}
