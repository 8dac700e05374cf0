"""The figures. Each plot function returns None if the study lacks its data."""
