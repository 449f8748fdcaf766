"""Our depthwise kernels as plans, a module for each family. `passes` lists their roles."""
