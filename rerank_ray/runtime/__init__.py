"""The Ray connection, cluster resources, parallel execution and the stage interface."""
