"""A node whose pods the scheduler plans from what the node publishes."""

from dataclasses import replace

from nri_plugin.allocation.choice import read_choice, write_choice
from nri_plugin.allocation.forecast import forecast
from nri_plugin.allocation.published import read_node, write_node
from nri_plugin.allocation.shape import Role
from nri_plugin.manifests.shape import shape_of
from tests.allocation.world import World, size


class Scheduled(World):
    def published(self):
        return read_node(write_node(self.books, "active"))

    def admit(self, manifest, **annotations):
        """Return the pod's spec and shape, once it has a sandbox."""
        shape = self.shapes[manifest.name] = shape_of(manifest)
        spec = self.pod(manifest.name, **annotations)
        spec.total = size(shape.millicpus / 1000, manifest.total_limits.memory)
        self.books.pods[spec.uid].millicpus = shape.millicpus
        return replace(spec, cgroup=""), shape

    def schedule(self, node, manifest, **annotations):
        """Bind the pod if it fits in `node`, and return that with the pod in it, or else None."""
        spec, shape = self.admit(manifest, **annotations)
        found = forecast(node, spec, shape)
        if found.refusal:
            self.delete(spec.uid)
            return None
        self.bind(spec.uid, write_choice(found.choice, spec.uid))
        return node.with_pod(spec.uid, found.choice.share)

    def bind(self, uid, annotation):
        if choice := read_choice(annotation, uid, self.shapes[uid]):
            self.books.choices = {**self.books.choices, uid: choice}

    def steps(self, uid, **options):
        """Start the pod's containers, one at each turn."""
        for each in self.shapes[uid].containers:
            key = f"{uid}/{each.name}"
            yield self.run(key, each.size.millicpus / 1000, each.size.memory, **options)
            if each.role is Role.INIT:
                self.stop(key)

    def start(self, uid, **options):
        return list(self.steps(uid, **options))[-1]
