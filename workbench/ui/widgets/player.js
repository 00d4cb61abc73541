// A picture with a time axis, words to click on it and under it, and a playhead. It all runs in the browser.
function element(tag, parent, className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className }));
}

function render({ model, el }) {
  const stage = element("div", el, "wb-stage");
  const picture = element("img", stage);
  const axis = element("div", stage, "wb-axis");
  const lane = element("div", axis, "wb-lane");
  const playhead = element("div", axis, "wb-playhead");
  const transcript = element("div", el, "wb-transcript");
  const all = element("button", transcript, "wb-all");
  const line = element("span", transcript);
  const share = (seconds) => `${(100 * seconds) / model.get("seconds")}%`;
  const within = (time) => Math.min(Math.max(time - model.get("offset"), 0), model.get("seconds"));
  let context, source, frame;

  function show(time) {
    playhead.style.display = time === null ? "none" : "block";
    playhead.style.left = share(within(time ?? 0));
    all.textContent = time === null ? "▶ Play all" : "■ Stop";
    model.get("words").forEach((word, index) => {
      const now = time !== null && word.start <= time && time < word.end;
      for (const parent of [lane, line]) parent.children[index]?.classList.toggle("wb-now", now);
    });
  }

  function stop() {
    cancelAnimationFrame(frame);
    source?.stop();
    source = undefined;
    show(null);
  }

  // Web Audio starts and stops on the sample. An <audio> element would run on into the next word.
  function play(start, end) {
    stop();
    const bytes = model.get("samples");
    const rate = model.get("rate");
    const samples = new Float32Array(bytes.buffer.slice(bytes.byteOffset, bytes.byteOffset + bytes.byteLength));
    const index = (time) => Math.round(time * rate) - Math.round(model.get("first") * rate);
    const part = samples.subarray(index(start), index(end));
    if (!part.length) return;
    context ??= new AudioContext();
    const buffer = new AudioBuffer({ length: part.length, sampleRate: rate });
    buffer.copyToChannel(part, 0);
    source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    const began = context.currentTime;
    source.start();
    (function follow() {
      const time = start + context.currentTime - began;
      if (time >= end) return stop();
      show(time);
      frame = requestAnimationFrame(follow);
    })();
  }

  // Buttons are reused, so that a change of method slides them to their new places.
  function placeWords() {
    const words = model.get("words");
    for (const parent of [lane, line]) {
      while (parent.children.length > words.length) parent.lastChild.remove();
      words.forEach((word, index) => {
        const button = parent.children[index] ?? element("button", parent);
        button.textContent = word.text;
        const [start, end] = [within(word.start), within(word.end)];
        const confidence = word.confidence < 0 ? "" : `, confidence ${word.confidence.toFixed(2)}`; // untranscribed speech has none
        const timing = `${word.start} to ${word.end} s${confidence}`;
        button.title = `${word.text}: ${word.placed ? timing : "not placed"}`;
        button.classList.toggle("wb-unsure", 0 <= word.confidence && word.confidence < 0.5);
        button.classList.toggle("wb-lacking", word.confidence < 0);
        button.classList.toggle("wb-crowded", !word.fits);
        button.classList.toggle("wb-lost", !word.placed);
        button.classList.toggle("wb-chosen", word.chosen);
        button.onclick = () => play(word.start, word.end);
        if (parent === lane) Object.assign(button.style, { top: `${50 * word.row}%`, left: share(start), width: share(end - start) });
      });
    }
  }

  function draw() {
    URL.revokeObjectURL(picture.src);
    picture.src = URL.createObjectURL(new Blob([model.get("value")], { type: "image/png" }));
    const [left, bottom, width, height] = model.get("lane").map((fraction) => `${100 * fraction}%`);
    Object.assign(axis.style, { left, width });
    Object.assign(lane.style, { bottom, height });
  }

  all.onclick = () => (source ? stop() : play(model.get("offset"), model.get("offset") + model.get("seconds")));
  model.on("change:value", draw);
  model.on("change:words change:seconds change:offset", placeWords);
  model.on("change:samples", stop);
  draw();
  placeWords();
  show(null);
  return () => {
    stop();
    context?.close();
    URL.revokeObjectURL(picture.src);
  };
}

export default { render };
