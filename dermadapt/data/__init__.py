"""From files to a table of images, to cached pixels, to paired batches."""
