"""The reference models that can be trained."""

TRAINING_TASKS = {
    "detector": ("falsifier.scenarios.driving.lessons:DETECTOR", 33000),
    "lane": ("falsifier.scenarios.driving.lessons:LANE", 6800),
    "robot": ("falsifier.scenarios.robot_training:ROBOT", 2000),
}
"""For each task, its `TrainingTask`, and the steps for which the shipped weights were trained."""
