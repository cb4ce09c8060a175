"""Closed-loop steps per CPU second on one Scenic program: ours, beside Scenic and VerifAI with PyBullet's camera.

    OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 .peers/search/bin/python benchmarks/scenic_speed.py

The peer is Scenic's own Newtonian simulator, an episode at a time, with VerifAI's sampler and monitor around it. In
each step it takes a picture with PyBullet, shadows on, and runs the same detector and the same emergency brake.
What our renderer does around PyBullet's camera (weather, lens, sensor) is not charged to it, nor is the translation
of its objects into our state. Both sides make their scenes and check the spec on the clock; loading is off it.
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from time import process_time

import numpy as np
import scenic
from scenic.simulators.newtonian.simulator import NewtonianSimulation, NewtonianSimulator
from verifai.monitor import mtl_specification
from verifai.samplers import ScenicSampler

from falsifier.loop.protocols import Observation
from falsifier.loop.system_config import Rig
from falsifier.renderers.bullet import BulletRenderer
from falsifier.run_config import Setup
from falsifier.scenarios.driving.contact import Footprints, compute_distance

PROGRAM = Path(__file__).parents[1] / "examples/scenic/rare_failure.scenic"
STEP_SECONDS = 0.1


class CameraSimulation(NewtonianSimulation):
    """Scenic's simulation, in which the emergency brake overrides the ego's pedals."""

    def __init__(self, bench, *args, **kwargs):
        self.bench, self.memory, self.gaps = bench, {}, []
        super().__init__(*args, **kwargs)

    def step(self):
        bench, ego = self.bench, self.objects[0]
        started, in_camera = process_time(), bench.renderer.camera_seconds
        state = bench.build_state(self)
        frames = bench.renderer.render(state)
        self.gaps.append((self.currentRealTime, float(compute_distance(Footprints.from_state(state)).min()) - 1))
        bench.excused += process_time() - started - (bench.renderer.camera_seconds - in_camera)
        percepts, odometry = bench.loop.perception(frames), (state.ego.speed, state.ego.yaw_rate)
        observation = Observation(
            self.currentRealTime, STEP_SECONDS, bench.renderer.camera, percepts, *odometry, self.memory
        )
        if (braking := -bench.loop.controller(observation).acceleration[0]) > 0:
            ego.throttle, ego.brake = 0, min(braking / 4.6, 1)
        super().step()


class PeerSimulator(NewtonianSimulator):
    def __init__(self, evaluator, program):
        self.loop, self.renderer, self.excused = evaluator.system, BulletRenderer(evaluator.system.renderer.camera), 0.0
        self.first = self.loop.world.start(evaluator.space.nominal()).state  # the map, the scenery and the meshes
        model = "scenic.simulators.newtonian.driving_model"
        self.sampler = ScenicSampler(scenic.scenarioFromFile(program, {"render": False}, model, mode2D=True))
        self.monitor = mtl_specification(["G(clear)"])
        super().__init__(self.sampler.scenario.workspace.network, render=False)

    def createSimulation(self, scene, **kwargs):
        return CameraSimulation(self, scene, self.network, False, False, False, **kwargs)

    def build_state(self, simulation):
        poses = np.array([(*obj.position[:2], obj.heading + np.pi / 2, obj.speed) for obj in simulation.objects]).T
        x, y, heading, speed = poses[:, :1]
        ego = replace(self.first.ego, x=x, y=y, heading=heading, speed=speed)
        x, y, heading, speed = poses[:, None, 1:]
        actors = replace(self.first.actors, x=x, y=y, heading=heading, speed=speed)
        return replace(self.first, step=simulation.currentTime, ego=ego, actors=actors)

    def run_episode(self, feedback):
        self.sampler.nextSample(feedback)
        simulation = self.simulate(self.sampler.lastScene, timestep=STEP_SECONDS, maxSteps=600)
        return len(simulation.gaps), self.monitor.evaluate({"clear": simulation.gaps})


def measure_peer(evaluator, seconds):
    # Scenic writes a pickle beside the map, so the peer gets a copy of the folder.
    with tempfile.TemporaryDirectory() as directory:
        peer = PeerSimulator(evaluator, str(Path(shutil.copytree(PROGRAM.parent, f"{directory}/copy")) / PROGRAM.name))
        _, feedback = peer.run_episode(None)
        steps, started, peer.excused = 0, process_time(), 0.0
        while process_time() - started < seconds:
            step_count, feedback = peer.run_episode(feedback)
            steps += step_count
        return steps / (process_time() - started - peer.excused)


def measure_falsifier(evaluator, episodes):
    rng = np.random.default_rng(0)
    evaluator.evaluate_scenes(evaluator.space.decode(rng.random((4, evaluator.space.dims))))
    started = process_time()
    results = evaluator.evaluate_scenes(
        evaluator.space.decode(rng.random((episodes, evaluator.space.dims)), np.arange(episodes))
    )
    return (results.steps - 1).clip(0).sum() / (process_time() - started)  # an episode's last sample has no frame


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for the peer")
    parser.add_argument("--episodes", type=int, default=128, help="for us")
    options = parser.parse_args()
    evaluator = Setup(PROGRAM, spec="always (gap > 1)", rig=Rig(device="cpu")).build()
    rates = measure_falsifier(evaluator, options.episodes), measure_peer(evaluator, options.seconds)
    print(f"ours {rates[0]:.0f}, peer {rates[1]:.1f} steps per CPU second: {rates[0] / rates[1]:.1f} times")


if __name__ == "__main__":
    main()
