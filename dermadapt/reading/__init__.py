"""Turns a user's files into a `Domain`: a table of images with their labels and ids."""
