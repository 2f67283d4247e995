model:
  strategy: deep_coral.DeepCORAL
