"""Policy trees, their exact search and constraints, and soft policies."""
