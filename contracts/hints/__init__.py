"""Read annotations: jaxtyping shapes, the names they bind, and the fields that a class declares."""
