"""What turns one set of settings into a model. Each kind is a subclass of base.Learner, named in registry.py."""
