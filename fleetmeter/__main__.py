from fleetmeter.cli import main

main(prog_name="fleetmeter")
