from ravine._cli.app import app

app(prog_name="ravine")
