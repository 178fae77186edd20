"""What a model can ignore. Each is one subclass of base.Nuisance, and one line in registry.py."""
