# The study's baseline, "Src". Every default is the study's recipe.
model:
  strategy: SourceOnly
