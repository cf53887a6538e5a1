import tensorflow as tf

weights, step = tf.Variable(tf.random.normal((100, 100))), tf.Variable(0, dtype=tf.int64)
checkpoint = tf.train.Checkpoint(weights=weights, step=step)
manager = tf.train.CheckpointManager(checkpoint, "out", max_to_keep=2)
manager.restore_or_initialize()
with tf.summary.create_file_writer("out/logs").as_default():
    while step < 6:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(weights**2)
        weights.assign_sub(tape.gradient(loss, weights))
        print("step", int(step.assign_add(1)))
        if step % 2 == 0:
            tf.summary.scalar("loss", loss, step)
            tf.summary.flush()
            manager.save()
