"""The study server: HTTP and the browser code."""
