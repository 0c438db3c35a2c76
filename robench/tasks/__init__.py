"""A task binds a defended model to a dataset. It gives attacks their objective, and judges what they return."""
