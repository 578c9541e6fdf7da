"""What is known of a model: its layers, how to call it, whose code runs in it, and when it has changed."""
