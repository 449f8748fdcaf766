"""Device code for cross-entropy.

Forward reads the logits once, and backward reads them again and writes their gradient. Each row adds its label both
ways, and two saved numbers. Tiles are logsumexp's, as is `F`: see `softmax.kernels`.

`masses` is (weight_ptr, kept, floor). A class's mass is its weight times kept·probability + floor. With LABELS there
are no probabilities, and a row adds the mass of its own class apart. Unless DENSE, no other class has any.
"""
