"""Classes that are spread over several processes."""
