"""The `images` task: classifying images."""
