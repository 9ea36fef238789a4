"""One module for each question, and the study of a model and task that they share."""
