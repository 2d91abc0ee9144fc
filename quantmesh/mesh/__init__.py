"""What the commands drive: mesh files, `apply`, folders of models, and the services of a cluster."""
