// Sends a file in parts, each when the kernel asks for it. Jupyter drops the connection on a message over 10 MB.
const PATIENCE_MS = 30000;

function render({ model, el }) {
  const input = Object.assign(document.createElement("input"), { type: "file", accept: "audio/*,video/*", hidden: true });
  const button = Object.assign(document.createElement("button"), { className: "jupyter-button", textContent: "Your audio…" });
  const status = Object.assign(document.createElement("span"), { className: "wb-upload" });
  el.append(input, button, status);
  let file, id, timer;

  function send(message, buffers = []) {
    model.send({ id, ...message }, undefined, buffers);
    clearTimeout(timer);
    timer = setTimeout(() => {
      status.textContent = " The kernel does not answer. Wait if it is busy; after a restart, run this cell again.";
    }, PATIENCE_MS);
  }

  async function answer(message) {
    if (message.id !== id) return; // it is for an earlier file, or for another view of this widget
    clearTimeout(timer);
    status.textContent = message.done ? "" : ` ${Math.floor((100 * message.start) / file.size)}% sent`;
    if (message.done) return;
    try {
      const part = await file.slice(message.start, message.stop).arrayBuffer();
      if (message.id === id) send({ start: message.start }, [part]);
    } catch (error) {
      if (message.id === id) send({ error: error.message });
    }
  }

  button.onclick = () => input.click();
  input.onchange = () => {
    if (!input.files.length) return;
    [file, id] = [input.files[0], Math.random()];
    input.value = ""; // or choosing the same file again would not count as a change
    send({ name: file.name, size: file.size });
  };
  model.on("msg:custom", answer);
  return () => {
    clearTimeout(timer);
    model.off("msg:custom", answer);
  };
}

export default { render };
