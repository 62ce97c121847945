"""The loop that schedules, runs and samples requests on one loaded model."""
