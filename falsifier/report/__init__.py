"""The HTML report, images and summary text of a run."""
