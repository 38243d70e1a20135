"""All use of torch's private API, and conversion between its objects and the model's."""
