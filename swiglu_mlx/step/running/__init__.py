"""Running a plan on a model. Start at plans.py."""
