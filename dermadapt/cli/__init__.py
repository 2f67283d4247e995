"""Arguments in, progress and tables out."""
