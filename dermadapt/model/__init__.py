"""Backbone, neck and head; the predictor; and the LightningModule that trains them."""
