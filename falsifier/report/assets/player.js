"use strict";
// Users' text reaches the page only as text nodes and as text drawn on a canvas.
const data = JSON.parse(document.getElementById("data").textContent);
const TRUTH = "#35e07a", DETECTED = "#ff9f1c";
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const number = (value) => (value === "inf" ? Infinity : value === "-inf" ? -Infinity : value ?? NaN);
const brief = (value) => (Number.isFinite(value) ? String(+value.toPrecision(3)) : String(value).replace("Infinity", "inf"));
const indexAt = (times, now) => Math.max(0, times.findLastIndex((time) => time <= now + 1e-6));

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function penOf(canvas, height) {
  const width = canvas.clientWidth, pen = canvas.getContext("2d");
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  return [pen, width];
}

function stroke(pen, points, style, width, dashes = []) {
  pen.beginPath();
  points.forEach(([x, y]) => pen.lineTo(x, y));
  Object.assign(pen, { strokeStyle: style, lineWidth: width }).setLineDash(dashes);
  pen.stroke();
}

function drawCamera(canvas, film, sheet, frame) {
  const [w, h] = film.size, scale = canvas.clientWidth / w, [pen, width] = penOf(canvas, h * scale);
  const left = (frame % film.columns) * w, top = Math.floor(frame / film.columns) * h;
  if (sheet.naturalWidth) pen.drawImage(sheet, left, top, w, h, 0, 0, width, h * scale);
  const outline = (box, style, grow) => {
    const [x0, y0, x1, y1] = box.map((each) => each * scale);
    Object.assign(pen, { strokeStyle: style, lineWidth: 2 }).strokeRect(x0 - grow, y0 - grow, x1 - x0 + 2 * grow, y1 - y0 + 2 * grow);
    return [x0, Math.max(y0 - 20, 0)];
  };
  film.truth[frame].forEach((box) => outline(box, TRUTH, 2));
  for (const { box, label, score } of film.detected[frame]) {
    const [x, y] = outline(box, DETECTED, 0), text = `${label} ${score.toFixed(2)}`;
    Object.assign(pen, { fillStyle: DETECTED }).fillRect(x - 1, y, pen.measureText(text).width + 6, 15);
    Object.assign(pen, { fillStyle: "#000" }).fillText(text, x + 2, y + 12);
  }
}

function drawAbove(canvas, film, frame) {
  const height = canvas.clientWidth * film.size[1] / film.size[0], [pen, width] = penOf(canvas, height);
  const [ego, ...actors] = film.bodies, [x, y] = ego.poses[frame], [x0, y0, heading] = ego.poses[0];
  const nearest = Math.min(...actors.map(({ poses }) => Math.hypot(poses[0][0] - x0, poses[0][1] - y0)));
  const scale = width / Math.min(Math.max(1.35 * nearest, 11 * ego.size[0]), 70);
  Object.assign(pen, { fillStyle: colour("page") }).fillRect(0, 0, width, height);
  pen.save();
  pen.translate(0.2 * width, height / 2);
  pen.scale(scale, -scale);
  pen.rotate(-heading);
  pen.translate(-x, -y);
  for (const corners of film.asphalt) {
    stroke(pen, [...corners, corners[0]], colour("line"), 1 / scale);
    Object.assign(pen, { fillStyle: colour("line") }).fill();
  }
  if (film.lines.length) {
    stroke(pen, [...film.lines[0], ...film.lines.at(-1).toReversed()], colour("soft"), 2 / scale);
    Object.assign(pen, { fillStyle: colour("line") }).fill();
    film.lines.slice(1, -1).forEach((line) => stroke(pen, line, colour("soft"), 1 / scale, [3, 6]));
  }
  for (const body of film.bodies) {
    const style = colour(body === ego ? "link" : "good"), [length, breadth] = body.size, pose = body.poses[frame];
    stroke(pen, body.poses, style, 1 / scale, [2 / scale, 4 / scale]);
    pen.save();
    pen.translate(pose[0], pose[1]);
    pen.rotate(pose[2]);
    Object.assign(pen, { fillStyle: style }).fillRect(-length / 2, -breadth / 2, length, breadth);
    pen.restore();
  }
  pen.restore();
  const metres = scale > 30 ? 1 : 10;
  stroke(pen, [[10, height - 10], [10 + metres * scale, height - 10]], colour("soft"), 2);
  Object.assign(pen, { fillStyle: colour("soft") }).fillText(`${metres} m`, 10, height - 16);
  pen.fillText("From above. The ego is blue.", 10, 18);
}

function drawSignal(canvas, clip, name, now) {
  const [pen, width] = penOf(canvas, 84), values = clip.signals[name].map(number), finite = values.filter(Number.isFinite);
  const low = Math.min(...finite), high = Math.max(...finite), start = clip.time[0], span = clip.time.at(-1) - start;
  const x = (time) => 44 + (width - 50) * (span ? (time - start) / span : 0.5);
  const y = (value) => 76 - 50 * (high > low ? (value - low) / (high - low) : 0.5);
  const upright = (time, ...style) => stroke(pen, [[x(time), 22], [x(time), 80]], ...style);
  stroke(pen, [[44, 80], [width - 6, 80]], colour("line"), 1);
  const stretches = [[]];
  values.forEach((value, i) => (Number.isFinite(value) ? stretches.at(-1).push([x(clip.time[i]), y(value)]) : stretches.push([])));
  stretches.forEach((points) => stroke(pen, points, colour("link"), 1.5));
  if (clip.decided !== null) upright(clip.decided, colour(clip.outcome === "failed" ? "fail" : "good"), 2, [4, 3]);
  upright(now, colour("soft"), 1);
  const value = values[indexAt(clip.time, now)];
  Object.assign(pen, { fillStyle: colour("ink") }).fillText(`${name} = ${brief(value)}`, 44, 15);
  if (Number.isFinite(value)) pen.fillRect(x(now) - 2, y(value) - 2, 4, 4);
  Object.assign(pen, { fillStyle: colour("soft"), textAlign: "right" });
  if (finite.length) new Set([low, high]).forEach((end) => pen.fillText(brief(end), 38, y(end) + 4, 38));
}

function playerOf(clip) {
  const { film } = clip, times = film ? film.time : clip.time, sheet = new Image();
  const canvas = (ariaLabel) => make("canvas", { role: "img", ariaLabel });
  const camera = canvas("The camera's view"), above = canvas("The view from above");
  const signals = Object.keys(clip.signals).map((name) => [canvas(name), name]);
  const slider = make("input", { type: "range", max: times.length - 1, ariaLabel: "Time" });
  const play = make("button", { className: "play" }, "Play"), clock = make("span", { className: "clock soft" });
  slider.value = indexAt(times, (clip.decided ?? times.at(-1)) - (film ? 1.5 : 0));
  let timer;
  const draw = () => {
    const frame = +slider.value;
    clock.textContent = `${+times[frame].toFixed(3)} s`;
    if (film) {
      drawCamera(camera, film, sheet, frame);
      drawAbove(above, film, frame);
    }
    signals.forEach(([each, name]) => drawSignal(each, clip, name, times[frame]));
  };
  const stop = () => {
    clearTimeout(timer);
    play.textContent = "Play";
  };
  const show = (frame) => {
    slider.value = frame;
    draw();
    if (frame === times.length - 1) return stop();
    timer = setTimeout(show, 1000 * Math.min(times[frame + 1] - times[frame], 20 / times.length), frame + 1);
  };
  play.onclick = () => {
    if (play.textContent === "Pause") return stop();
    play.textContent = "Pause";
    show(0);
  };
  slider.oninput = () => (stop(), draw());
  if (film) Object.assign(sheet, { onload: draw, src: `data:image/jpeg;base64,${film.jpeg}` });
  const key = (className, text) => make("span", { className: "soft legend" }, make("i", { className }), text);
  const parts = [
    film && make("div", { className: "views" }, camera, above),
    make("div", { className: "controls" }, play, slider, clock, ...(film ? [key("truth", "truth"), key("detected", "detected")] : []),
      clip.outcome === "failed" && clip.decided !== null ? key("fail", "violation") : ""),
    make("p", { className: "lines" }, [clip.explanation, clip.diagnosis?.text].filter(Boolean).join(" ")),
    make("div", { className: "signals" }, ...signals.map(([each]) => each)),
    data.replay && make("pre", { className: "command" }, `${data.replay} ${clip.id}`),
  ];
  return { parts: parts.filter(Boolean), draw, stop };
}

for (const root of document.querySelectorAll(".player")) {
  const stage = make("div");
  let player;
  const tabs = root.dataset.clips.split(" ").map((id) => {
    const tab = make("button", {}, id);
    tab.onclick = () => {
      player?.stop();
      player = playerOf(data.clips[id]);
      stage.replaceChildren(...player.parts);
      tabs.forEach((each) => (each.ariaPressed = each === tab));
      player.draw();
    };
    return tab;
  });
  root.append(make("div", { className: "controls" }, make("span", { className: "soft" }, "Episode"), ...tabs), stage);
  tabs[0].click();
  addEventListener("resize", () => player.draw());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => player.draw());
}
