"""The parts that run whole jobs with pservers. All of a job's trainers share one GPU."""

import statistics

from tests.cuda.gpu_check.context import ROOT, Failure, Skipped, attempt_each
from tests.cuda.gpu_check.tensor_files import expect_close, expect_close_files, expect_same_bytes

FASHION_MNIST = ROOT / "fashion-mnist"
LEAST_ACCURACY = 0.855


def train_on_each(context, clusters, *flags):
    def train(cluster):
        return context.train(*flags, cluster=cluster, save=True)

    return attempt_each(train, clusters, at_a_time=len(clusters))


def train_fashion_mnist(context):
    if not FASHION_MNIST.exists():
        raise Skipped("Fashion-MNIST was not packed")
    flags = ["--model=lenet", f"--data={FASHION_MNIST}", "--precision=bf16", "--epochs=3"]
    flags += ["--batch_size=128", "--lr=0.01", "--momentum=0.9"]
    jobs = train_on_each(context, [(2, 2), (1, 2), (3, 2)], *flags)
    accuracies = [job.events("eval")[-1]["accuracy"] for job in jobs]
    summary = f"lenet reaches {accuracies[0]:.2%} in bf16 with 2 pservers and 2 trainers"
    if accuracies[0] < LEAST_ACCURACY:
        raise Failure(f"{summary}, which is below {LEAST_ACCURACY:.1%}")
    expect_same_bytes(f"{summary}, but 1, 2 and 3 pservers", jobs)
    return f"{summary}, and 1 and 3 pservers save the same bytes"


def share_the_gpu(context):
    job = ["--data=synthetic", "--batch_size=8", "--momentum=0.9"]
    large = ["--model=se_resnext50", "--lr=0.001"]

    def compare(model):
        steps = f"--steps={context.size(7, 2)}"
        context.gradwire("compare", (2, 2), *context.device_flags, *job, steps, *model)

    def repeat(precision):
        flags = [*job, *context.size(large, ["--model=lenet"]), "--steps=3", precision]
        expect_same_bytes("1 and 3 pservers", train_on_each(context, [(1, 2), (3, 2)], *flags))

    models = [["--model=lenet"], ["--model=word2vec", "--vocabulary_size=300"]]
    checks = {f"compare {m[0]}": (compare, m) for m in [*context.size([large], []), *models]}
    checks |= {f"repeat {p}": (repeat, p) for p in ("--precision=bf16", "--tf32")}
    attempt_each(lambda name: checks[name][0](checks[name][1]), checks, at_a_time=2)
    return (
        "two trainers equal one process, and in bf16 and TF32 the pservers' number changes no bit"
    )


def train_tables(context):
    job = ["--data=synthetic", "--lr=0.5", "--steps=4", f"--batch_size={context.size(256, 6)}"]
    models = {
        "deepfm": ["--model=deepfm", "--optimizer=sgd"],
        "word2vec": ["--model=word2vec", "--vocabulary_size=300", "--tables=embedding"],
    }

    def train(model):
        flags = [*job, *models[model]]
        on_host = context.train(*flags, "--device=cpu", cluster=(1, 2), save=True)
        jobs = train_on_each(context, [(1, 2), (3, 2)], *flags)
        expect_close("loss", jobs[0].losses(), on_host.losses(), 1e-5)
        expect_close_files(jobs[0].model, on_host.model, 1e-5)
        expect_same_bytes("1 and 3 pservers", jobs)

    attempt_each(train, models)
    return f"{' and '.join(models)} train to the CPU's weights and rows"


def train_in_slices(context):
    job = ["--data=synthetic", "--slices=4", "--momentum=0.9", "--steps=3"]
    job += [f"--batch_size={context.size(16, 4)}"]
    large = ["--model=se_resnext50", "--batch_norm=local", "--lr=0.001", "--precision=bf16"]
    models = {"lenet": ["--model=lenet"], "deepfm": ["--model=deepfm"]}
    models |= context.size({"se_resnext50": large}, {})

    def train(model):
        jobs = train_on_each(context, [None, (2, 3)], *job, *models[model])
        expect_same_bytes("one process and three trainers", jobs)

    attempt_each(train, models)
    return f"in four slices, three trainers save the bytes of one process: {', '.join(models)}"


def final_loss(job):
    return statistics.mean(job.losses()[-5:])


def train_in_relaxed_modes(context):
    flags = ["--model=mlp", "--data=synthetic", "--lr=0.02", "--steps=40"]
    flags += [f"--batch_size={context.size(128, 16)}"]
    sync = context.train(*flags, cluster=(2, 1), save=True)

    def train(run):
        mode, trainers = run
        job = context.train(*flags, f"--mode={mode}", cluster=(2, trainers), save=True)
        if trainers == 1:
            expect_same_bytes("sync and ssp with one trainer", [sync, job])
        # A step of two trainers is two updates, so the loss must fall faster than in sync.
        elif not final_loss(job) < final_loss(sync) < sync.losses()[0]:
            raise Failure(f"the loss ends at {final_loss(job)}, and in sync at {final_loss(sync)}")
        if mode == "ssp" and max(step["staleness"] for step in job.events()) > 1:
            raise Failure("an update was more than one step stale")
        return final_loss(job)

    relaxed, bounded, _ = attempt_each(train, [("async", 2), ("ssp", 2), ("ssp", 1)])
    losses = f"{relaxed:.2f} in async, {bounded:.2f} in ssp and {final_loss(sync):.2f} in sync"
    return f"the loss falls from {sync.losses()[0]:.2f} to {losses}"
