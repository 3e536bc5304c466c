"""Result tables as HTML pages and figures."""
