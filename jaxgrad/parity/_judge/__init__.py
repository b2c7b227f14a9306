"""Whether two results agree, and the report that says so. It knows neither framework."""
