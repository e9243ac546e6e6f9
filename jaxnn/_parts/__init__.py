"""What `jaxnn.parts` is made of: choosing parts, rebuilding a model, and watching it run."""
