"""The recipes `iianet`, `avconvtasnet` and `avtfgridnet`."""
