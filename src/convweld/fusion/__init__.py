"""`fuse`, `unfuse` and `explain`: capture a forward with Dynamo, and lower its graph to regions."""
