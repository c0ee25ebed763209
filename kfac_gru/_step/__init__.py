"""The stages of a step that come before the update rule, and the engine that runs them."""
